"""What edge8 knows of each op, by family. `table.py` joins the entries."""
