"""Reading a measurement log: a delimited text file from a logger or a spreadsheet."""
