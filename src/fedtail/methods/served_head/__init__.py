"""Parts that change the head which is scored and saved."""
