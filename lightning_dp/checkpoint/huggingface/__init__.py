"""Export a checkpoint as a folder that Hugging Face's transformers or peft loads.

Start at `export.py`. Training uses only `record.py`; the other modules import transformers.
"""
