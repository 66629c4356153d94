"""The paper's table 4 on synthetic scenes, where the truth can be rendered."""
