"""Reading users' files and Hub data sets as documents or rows."""
