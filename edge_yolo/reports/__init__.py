"""The templates of the HTML reports."""
