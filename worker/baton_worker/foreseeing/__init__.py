"""What a model would be once it was fetched and converted, from as little as its config."""
