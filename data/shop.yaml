# Text to SQL on an invented shop. shop_metric.py runs each query and compares the rows.
name: shop
data:
  train: shop.csv
  group: pattern  # questions from one template stay in one split
task:
  instruction: |
    Write one SQLite query that answers the question. The tables are
    customers(id, name, city, age), products(id, name, category, price, stock)
    and orders(id, customer_id, product_id, quantity, year).
  inputs: [question]
  answer: sql
  metric: shop_metric:same_rows
model:
  name: HuggingFaceTB/SmolLM2-360M-Instruct
  max_tokens: 64
