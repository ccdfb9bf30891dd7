"""One HTML page of a comparison and its runs, drawn with plotly.js. It never imports torch."""
