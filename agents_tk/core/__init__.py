"""What every layer uses: types, checks, files, seeds and tensor helpers."""
