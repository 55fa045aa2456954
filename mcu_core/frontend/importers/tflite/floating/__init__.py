"""Float and hybrid files, as a float graph. Only this part of the importer needs torch."""
