"""The page at /, for trying and comparing what the server holds."""
