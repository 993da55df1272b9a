# One reply that fixes each task, for scripted agents. No sandbox can see this file.
temperature: |-
  The offset has the wrong sign.
  ```bash
  sed -i 's/- 32/+ 32/' temperature.py
  ```
pages: |-
  The division must round up.
  ```bash
  sed -i 's|items // per_page|(items + per_page - 1) // per_page|' pages.py
  ```
basket: |-
  Every basket shares the default list, so I will copy it.
  ```bash
  sed -i 's/self.prices = prices/self.prices = list(prices)/' basket.py
  ```
versions: |-
  The parts are compared as text, so I will make them numbers.
  ```bash
  sed -i 's/tuple(version.split("."))/tuple(map(int, version.split(".")))/' versions.py
  ```
bisection: |-
  The lower bound must move past the middle.
  ```bash
  sed -i 's/low = middle$/low = middle + 1/' bisection.py
  ```
invoice: |-
  I will write the missing module.
  ```bash
  cat > invoice/money.py <<'EOF'
  def format_cents(cents):
      return f"${cents // 100}.{cents % 100:02}"
  EOF
  ```
bookings: |-
  A merged booking must keep the later end.
  ```bash
  sed -i 's/(merged\[-1\]\[0\], end)/(merged[-1][0], max(merged[-1][1], end))/' bookings.py
  ```
word-count: |-
  uniq needs sorted input.
  ```bash
  sed -i 's/| uniq -c/| sort | uniq -c/' top_word.sh
  ```
