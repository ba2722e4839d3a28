"""The one reader of tables, from any file or data frame."""
