"""Pieces of bash that hand their words to `show`."""

# ruff: noqa: E501, SIM905
SNIPPETS = r"""
a=1 b=2
show $a/$b/c.x $a-$b-$a "$a"x'$b' \$a a#b $ a$ "" '' x""
---
a=x; b=y; export D=$a/$b/c E="$a $b"; show $D $E "$E"
---
show a\
b "c \
  d" 'e \
f' "g"\
"h" \
  i
---
A="--lr 1e-4 \
   --x 'a b'
   --y"; show $A "$A"; eval show $A
---
show '{"a": {"b": [1, 2]}}' "{\"a\": \"$1\"}" a=['x','y'] +k.l=$((2*3)) "a\b\$\\" $'a\tb\'\x41'
---
e=; show ${u:-d} ${e:-d} ${e-d} "${u-a b}" ${u:-a b} ${u:-"a b"} "${u:-'q'}" ${e:+w} ${1:+w} "${u:+w}"
show ${v:=5} $v ${u:-${w:-deep}} ${u:-a=b;c} "${u:-{\"a\":1\}}" ${e+set} ${u+set} ${u:-} "${u:-}"
---
p=/a/b.c/d.tar.gz; show ${p#*/} ${p##*/} ${p%.*} ${p%%.*} ${p/a/X} ${p//a/X} ${p//[.\/]/_} ${#p}
show ${p:3} ${p:3:3} ${p: -2} ${p:1:-3} ${p^^} ${p/#\/a/Y} ${p/%gz/xz} "${p%"*"}" "${p##*.}" ${p//\//-}
---
a=(x "y z" # comment
  --k=$1 \
  w); a+=(v); a[7]=q; show "${a[@]}" ${a[@]} "${a[*]}" ${#a[@]} ${a[1]} $a ${a[-1]} "${!a[@]}"
b=(); show "${b[@]}" "p${a[@]:1:2}s" "${a[@]/y/Y}" ${#b[@]} ${b[@]+"${b[@]}"}
---
declare -A m=([a]=1 ["b c"]=2); m[d]=3; k="b c"; show ${m[a]} ${m[$k]} ${m[d]} ${#m[@]} ${m[z]:-no}
---
show "$@" $@ "$*" $# "${@:2}" ${9:-x} "$4"; shift; show "$1"; set -- a b; show $2; n=2; show ${!n}
---
a=7; b=a+1; show $((a/2)) $((-a/2)) $((-a%3)) $((2**3**2)) $((b*2)) $((a>3?1:2)) $((010+0x10+10#09))
show $((a++)) $((++a)) $((a+=2,a)) $((0&&1/0)) $((1<<62<<1)) $[a+1] $((-2**2)) $((5--2)) $((!a||~0))
((a*=2)); let c=a+1 "d = c * 2"; declare -i n=2+3; n+=4; show $a $c $d $n $((3**1000000)) $((2*3--1))
---
show `expr 4 \* 2 + 010` $(expr $3 / 2) $(echo a   b) "$(echo "a   b")" $(basename /a/b.c .c) `# c` x
show $(dirname /a/b/) $(dirname a) $(dirname /a) $(basename a/b/) $(seq -s, 0 3) $(printf '%03d-%s' 7 x)
show $(echo 0,1,2 | tr ',' '\n' | wc -l) $(echo 0,1 | awk -F, '{print NF}') $(case a in a) echo k;; esac)
---
show a{b,c}d {1..3} {a} {} x={a:1,b:2} "{a,b}" {01..03} {a,b{1,2}} {5..1..2}
---
IFS=, read -ra g <<< "0,1,,3"; show "${g[@]}"; x=a:b::c; IFS=:; show $x "${g[*]}"; unset IFS; show $x
read a b <<< "p q"; show $a $b
---
if [ $3 -gt 2 -a "$1" = one ]; then show a; else show b; fi
if [[ $1 == t* ]]; then show c; elif [[ $2 =~ ^(t[a-z]+)\ w && ! -z $1 ]]; then show ${BASH_REMATCH[1]}; fi
[ -z "$u" ] && r=e || r=f; show $r; test -n "$u" || show g; [[ $1 == "o*" ]] || show h; ! false && show i
[ ! "$1" != one ] && show j; (( $3 > 5 )) || show k; [[ ( a < b || 1 -eq 2 ) && 2+1 -eq $3 ]] && show l
false; show $?; true || false && show m; ! true | false && show n; e=; [ $e = x ] || show o
---
case $1 in a|o?e) show 1;& b) show 2;; *) show 3;; esac
case "$2" in
  # comment
  "two "*) show 4 ;;&
  (x) ;;
  *)
    show 5
esac
---
f() { local a=$1; shift; b=$#; show "$a" "$@"; return 1; show no; }
function g { echo "<$1>"; }
h()
{
  show h
}
a=0; f "x y" z w || show $a $b $(g q); h
---
for x in a "b c"; do for ((i=0; i<3; i++)); do [ $i = 1 ] && continue 2; show $x $i; done; done
i=0; while [ $i -lt 5 ]; do i=$((i+1)); if ((i == 3)); then break; fi; show $i; done
until ((i == 0)); do ((i--)); done; for a; do show "$a" $i; done
while [[ $# -gt 0 ]]; do case $1 in one) v=$2; shift 2;; *) shift;; esac; done; show "$v"
---
a=1; (a=2; show $a); { a=3; }; a=4 | true; show $a; a=5 show $a; a=6 b=$a; show $b; (exit 1) || show x
! { false; } && ! if true; then false; fi && show negated
true | true | true
show y 2>&1 z
---
a=1; export a=2 b=$a; readonly c=3; declare d=4 e; s=x; s+=" y"; unset a; show "$a" $b $c $d $s
---
x=1; t=$(cat <<E
a $x \$x "q" 'r' \
b \" $((x+1))
E
); u=$(cat <<-'E'
	a $x \
	b
	E
); show "$t" "$u"
read -r -d '' v <<E
  --a $x
  --b
E
show "$v"
---
export -f show; export a=1; b=2; bash -c 'show $a "${b:-none}" $1' name first; bash -c "show $b \"x y\""
bash <<E
show $b \$a \\
  c
E
---
show a \

show b \
# show c
show d
---
Setup() { show "it's (fine)"; }
Setup now
if ( test -n a )
then show yes; fi
if show this is it
then :; fi
x='
Here is my script:
```
--flag
'; show "$x"
""".split("\n---\n")
