"""The metrics of the paper's section 5.1: camera accuracy, cross-view consistency and quality."""
