"""What commands show, in a terminal or as a page.

It is given its data, and calls no daemon. Users' names are always shown as text, never as markup.
"""
