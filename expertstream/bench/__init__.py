"""The measurements behind `expertstream bench`. Printing them is the command's job."""
