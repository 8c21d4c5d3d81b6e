"""The frame sources of `chipnode detect`: video files, cameras, images and imagezmq senders."""
