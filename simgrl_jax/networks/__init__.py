"""The trunks, projection, actor and critic, and the convolutions that they run on."""
