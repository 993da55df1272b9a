PRAGMA page_size = 512;

CREATE TABLE authors (id INTEGER PRIMARY KEY, name TEXT, country TEXT);
INSERT INTO authors VALUES
  (1, 'Jane Austen', 'England'),
  (2, 'Jules Verne', 'France'),
  (3, 'Mark Twain', 'USA'),
  (4, 'Victor Hugo', 'France'),
  (5, 'Mary Shelley', 'England'),
  (6, 'Bram Stoker', 'Ireland'),
  (7, 'Émile Zola', 'France'),
  (8, 'Jack London', 'USA');

CREATE TABLE books (
  id INTEGER PRIMARY KEY,
  title TEXT,
  author_id INTEGER REFERENCES authors(id),
  price INTEGER,
  stock INTEGER
);
INSERT INTO books VALUES
  (1, 'Emma', 1, 9, 4),
  (2, 'Dracula', 6, 8, 0),
  (3, 'Persuasion', 1, 7, 6),
  (4, 'The Mysterious Island', 2, 14, 2),
  (5, 'Michael Strogoff', 2, 11, 0),
  (6, 'Roughing It', 3, 12, 3),
  (7, 'Les Misérables', 4, 24, 5),
  (8, 'Frankenstein', 5, 6, 12),
  (9, 'Germinal', 7, 13, 1),
  (10, 'White Fang', 8, 5, 7),
  (11, 'Mansfield Park', 1, 10, 0),
  (12, 'Martin Eden', 8, 16, 2);
