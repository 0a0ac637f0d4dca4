"""Save and load training state by parameter name, as a full file or as a sharded folder.

Start at `format.py`, `folder_writer.py` and `opening.py`.
"""
