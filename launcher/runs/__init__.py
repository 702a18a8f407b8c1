"""The run folder: IDs, paths, records, locks and checkpoints."""
