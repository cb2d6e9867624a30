"""Reads a folder of torch's distributed checkpoint, without torch and without running its code.

The folder's `.metadata` is a pickle that lists each tensor's chunks, with the file and the range
of bytes of each. Such a range is what `torch.save` writes for one tensor: a zip archive.
"""
