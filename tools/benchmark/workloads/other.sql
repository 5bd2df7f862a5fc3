create table customers(id integer primary key, name text unique, town text);
create table orders(id integer primary key, customer integer, amount integer, day integer);
create index by_customer on orders(customer, day);
with recursive n(i) as (values (1) union all select i + 1 from n where i < 2000)
  insert into customers select i, 'name ' || (i * 31 % 2003), 'town ' || (i % 40) from n;
with recursive n(i) as (values (1) union all select i + 1 from n where i < 10000)
  insert into orders select i, i * 613 % 2000 + 1, i * 37 % 500, i % 365 from n;
select town, sum(amount) s from orders join customers on customers.id = customer
  group by town order by s desc, town limit 3;
select count(*) from customers
  where (select max(amount) from orders where customer = customers.id) > 400;
update orders set day = day + 1 where customer in (select id from customers where town = 'town 7');
select name from customers order by substr(name, 7), length(name), id limit 2;
