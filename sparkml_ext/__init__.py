"""Fast, fault-tolerant estimators for PySpark, with MLlib's names."""

__version__ = "0.2.0"
