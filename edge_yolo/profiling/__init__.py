"""Where each millisecond goes: `profile`, its sensors and its reports."""
