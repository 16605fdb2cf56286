"""Reading data, splitting it, spreading it over clients and turning it into batches."""
