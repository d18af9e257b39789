"""Tables in and out: CSV, TSV, Parquet and JSON Lines, whose rows the results join."""
