"""Every setting, declared once; the layers they come from; model and dataset configs."""
