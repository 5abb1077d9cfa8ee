"""The settings in other tools' pictures. They come from strangers, and are only data.

Each tool has one module, with one table. A field or node that is not in its table is refused by name.
"""
