"""Qiln beside other CPU engines, measured in turn."""
