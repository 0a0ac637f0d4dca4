"""One engine for DDP and ZeRO. A stage only says what is sharded; start reading at `engine.py`."""
