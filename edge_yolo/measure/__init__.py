"""Accuracy, anchors and profiling, with the data sets and the HTML page that they share."""
