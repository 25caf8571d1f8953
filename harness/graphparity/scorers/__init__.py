"""Do two ways to score the same proposed tokens give the same scores?"""
