"""Text, HTML, plots and progress.

document           tables that show in a shell and in a notebook
describing         the sections of `describe()`
trees, tree_plot   a tree as text, and as a figure
plots              the other figures
progress           the bar and the log
"""
