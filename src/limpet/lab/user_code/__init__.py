"""Finding what a user names as `module:name`, and telling when its code has changed."""
