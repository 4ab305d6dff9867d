"""The live web view of a folder of runs."""
