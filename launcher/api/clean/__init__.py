"""What a work folder holds, what of that could go, and removing it.

Only what fmlaunch itself wrote, and knows by its name or its manifest, is ever offered.
"""
