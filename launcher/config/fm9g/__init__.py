"""What is particular to the old FM9G stack: its model config, its wrapper and that wrapper's arguments."""
