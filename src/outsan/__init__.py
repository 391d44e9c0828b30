from outsan.errors import OutsanWarning
