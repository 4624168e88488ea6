"""The `extract` job: a PDF or a text file in, readable text out."""
