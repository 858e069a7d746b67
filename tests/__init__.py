"""A regular package, since Pgx installs one of this name that would come before a plain folder."""
