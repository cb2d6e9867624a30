"""Draws what the commands show, in a terminal or as a web page.

This package calls no daemon. Users' names are always shown as text, and never read as markup.
"""
