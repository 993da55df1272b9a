PRAGMA page_size = 512;

CREATE TABLE shelters (id INTEGER PRIMARY KEY, city TEXT, capacity INTEGER);
INSERT INTO shelters VALUES
  (1, 'Leeds', 8),
  (2, 'York', 5),
  (3, 'Bath', 12);

CREATE TABLE pets (
  id INTEGER PRIMARY KEY,
  name TEXT,
  species TEXT,
  age INTEGER,
  shelter_id INTEGER REFERENCES shelters(id)
);
INSERT INTO pets VALUES
  (1, 'Max', 'dog', 3, 1),
  (2, 'Luna', 'cat', 1, 2),
  (3, 'Biscuit', 'dog', 9, 3),
  (4, 'Clover', 'rabbit', 2, 1),
  (5, 'Otis', 'cat', 12, 3),
  (6, 'Pepper', 'dog', 5, 2),
  (7, 'Mabel', 'cat', 7, 1),
  (8, 'Rufus', 'dog', 4, 3),
  (9, 'Hazel', 'rabbit', 6, 3),
  (10, 'Ziggy', 'cat', 8, 2),
  (11, 'Nell', 'dog', 11, 1);
