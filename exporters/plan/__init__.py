"""The plan, which is the one contract between calibration, the writers and the report."""
