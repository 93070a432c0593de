"""Tables, HTML and exports of a study."""
