"""The JSON of each API that the endpoint speaks: its request, its response, its stream and its errors."""
