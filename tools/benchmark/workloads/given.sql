create table t(a integer primary key, b text, c real);
with recursive n(i) as (select 1 union all select i + 1 from n where i < 12000)
  insert into t select i, printf('%05d x', i * 7919 % 10007), i / 7.0 from n;
create index by_b on t(b);
select count(*), sum(c), max(b) from t where b like '0%1 x';
select b, count(*) n from t group by b order by n desc, b limit 3;
select count(*) from t x join t y on x.b = y.b where x.a < 4000;
update t set c = c * 2 where a % 3 = 0;
delete from t where a % 5 = 0;
select avg(c), count(distinct b) from t;
