"""What a vendor fills in: `vendor` for the query, and one optional part for each other purpose."""
