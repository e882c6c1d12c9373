"""Tables: text with separators, Excel and Parquet."""
