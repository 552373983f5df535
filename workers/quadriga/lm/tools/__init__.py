"""The programs behind `quadriga evaluate`, `sample` and `export`."""
