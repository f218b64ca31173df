"""What a folder or hub id holds; checking it and loading it. Nothing here writes to one."""
