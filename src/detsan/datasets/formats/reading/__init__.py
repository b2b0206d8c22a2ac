"""What the readers share: the table's builder, finding images, and parsing CSV, XML and shapes."""
