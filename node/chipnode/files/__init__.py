"""File input: images, video, class directories, chip lists and box annotations."""
