"""What runs inside an application that is being recorded.

Its Python may be older and lack castguard. So these modules import only each other, by relative
names, and the standard library and NumPy, and they keep to Python 3.8.
"""
