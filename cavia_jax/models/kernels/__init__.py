"""Operations that have a separate implementation for each back end."""
